"""`multiworld bench`: times this backend and its rivals alternately, in the same processes."""
