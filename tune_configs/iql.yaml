# How far IQL's policy leans towards the better logged actions, and how fast its nets learn.
algorithm: iql
search: optuna
trials: 24
seeds: 2
space:
  expectile: {low: 0.5, high: 0.95}
  temperature: {low: 0.001, high: 0.3, log: true}
  target_update_rate: {low: 0.005, high: 0.3, log: true}
  learning_rate: {low: 0.0002, high: 0.005, log: true}
trial_settings: {updates: 6000, validations: 4}
asha: {grace: 0.5, reduction: 2}
retrain: 3
