# The same six settings for GAVE's loss as the paper prints it. The ranges hold the authors' values, and go low enough
# to all but switch value guidance off.
algorithm: gave-printed
search: optuna
trials: 24
seeds: 2
space:
  alpha_1: {low: 1, high: 1000, log: true}     # return loss
  alpha_2: {low: 0.05, high: 100, log: true}   # action loss
  alpha_3: {low: 0.05, high: 400, log: true}   # expectile loss
  alpha_4: {low: 0.01, high: 400, log: true}   # value-guidance loss
  alpha_r: {low: 1, high: 1000, log: true}
  tau_e: {low: 0.5, high: 0.995}
settings:
  learning_rate: 0.003  # at the preset's rate, a short trial ends before the losses have any effect
  action_unit: 8        # the dense data's units; in the sparse data's, the action loss drowns the others
  return_unit: 0.1
trial_settings: {updates: 400, validations: 1}
retrain: 3
