"""The evaluation protocols: their matching rules, defaults and summary metrics."""
