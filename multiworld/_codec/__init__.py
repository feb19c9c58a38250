"""The two released serializers: `payload` for channels, and `manifest` for training state."""
