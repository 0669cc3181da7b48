"""Maps a model's name to a version, and that version to a replica."""
