"""Everything that needs a real card, in one report. See docs/on-a-card.md."""
