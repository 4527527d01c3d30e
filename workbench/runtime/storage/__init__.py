"""Files: safetensors with a checksum, written atomically. docs/files.md has the format."""
