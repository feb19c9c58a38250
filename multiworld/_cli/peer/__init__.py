"""`multiworld doctor --peer STORE`: run on two hosts, it checks the way between them."""
