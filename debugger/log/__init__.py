"""The trace on disk: record framing, the file set and the writer."""
