"""`multiworld status --live`: asks the members what they are doing, and says what is wrong."""
