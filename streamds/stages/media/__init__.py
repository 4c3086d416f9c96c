"""Pictures and sounds: reading their files, and making a model's inputs of them with its processor."""
