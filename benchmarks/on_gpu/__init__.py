"""Everything that needs a real GPU, in one report. See docs/on-a-card.md."""
