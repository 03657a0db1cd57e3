"""Pure array functions: sampling, scores, splits, exact means, metrics and tuning. No I/O."""
