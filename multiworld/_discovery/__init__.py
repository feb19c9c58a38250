"""What serving and weights share: members that find each other in a store, and connect in pairs."""
