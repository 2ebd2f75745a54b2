# How widely SORL explores, and how far a round may move from the logs and from the last round.
# Add start=RUN, so that the trials share one safe policy.
algorithm: sorl
search: optuna
trials: 12
seeds: 1
space:
  spread: {low: 0.05, high: 0.3, log: true}
  sharpness: {low: 2, high: 30, log: true}
  conservatism: {low: 0.002, high: 0.03, log: true}
  anchoring: {low: 0.0001, high: 0.01, log: true}
retrain: 2
