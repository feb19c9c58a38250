"""`multiworld bench`: this backend beside others, in the same processes and by turns."""
