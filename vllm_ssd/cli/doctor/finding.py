"""What one check says: a verdict, and a sentence or two."""

Finding = tuple[str, str]
OK, WARN, FAIL, SKIP = "ok", "warn", "FAIL", "skip"
