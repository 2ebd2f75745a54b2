# How the two-headed net learns. The data is a pacing log; with --eval-data, trials are scored by a simulated A/B test.
algorithm: pid-gains
search: optuna
trials: 12
seeds: 2
space:
  learning_rate: {low: 0.0005, high: 0.02, log: true}
  weight_decay: {low: 0.001, high: 1.0, log: true}
  hidden: [[32, 32], [64, 64], [128, 128]]
trial_settings: {validations: 1}
retrain: 3
