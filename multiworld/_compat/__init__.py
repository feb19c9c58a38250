"""What lets programs written for cisco-open/pymultiworld 0.2.3 run unchanged."""
