"""What only a shared drafter needs, on both sides of the link."""
