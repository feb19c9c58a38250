"""`multiworld run`: supervises the replicas of one host."""
