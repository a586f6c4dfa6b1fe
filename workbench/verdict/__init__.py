"""From states, findings and gaps to a status."""
