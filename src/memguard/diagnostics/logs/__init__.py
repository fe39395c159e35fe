"""Reading anyone's training log as a stream: bytes, passages, lines, mentions of errors, diagnosed errors."""
