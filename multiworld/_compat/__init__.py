"""The API of cisco-open/pymultiworld 0.2.3, so that programs written for it run unchanged."""
