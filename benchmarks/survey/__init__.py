"""The hunt for slow and refused models: many shortened architectures, beside two peers."""
