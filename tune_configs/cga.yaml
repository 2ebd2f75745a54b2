# How CGA's generator explores and how hard regret is punished. The score is revenue less twice the regret.
algorithm: cga
search: optuna
trials: 12
seeds: 1
space:
  temperature: {low: 0.02, high: 0.2, log: true}
  regret_penalty: {low: 10, high: 3000, log: true}
  learning_rate: {low: 0.001, high: 0.01, log: true}
  width: [16, 32, 64]
trial_settings: {updates: 1000, validations: 2}
asha: {grace: 0.5, reduction: 2}
retrain: 3
