# How conservative V-CQL's Q is, how firmly its shape is held, and how sharply the policy follows it.
algorithm: vcql
search: optuna
trials: 24
seeds: 2
space:
  conservatism: {low: 0.0001, high: 0.1, log: true}
  anchoring: {low: 0.00003, high: 0.1, log: true}
  temperature: {low: 0.0003, high: 0.03, log: true}
  learning_rate: {low: 0.0002, high: 0.005, log: true}
trial_settings: {updates: 4000, validations: 4}
asha: {grace: 0.5, reduction: 2}
retrain: 3
