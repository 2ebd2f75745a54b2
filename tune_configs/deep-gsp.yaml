# How Deep GSP explores and learns. The metrics' weights define the score, so set them on the command line instead.
algorithm: deep-gsp
search: optuna
trials: 16
seeds: 2
space:
  exploration: {low: 0.03, high: 0.3, log: true}
  learning_rate: {low: 0.001, high: 0.01, log: true}
  critic_rate: {low: 0.001, high: 0.02, log: true}
  width: [16, 32, 64]
asha: {grace: 0.5, reduction: 2}
retrain: 3
