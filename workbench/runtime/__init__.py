"""What every job shares: errors, progress, memory, devices and Optax steps."""
