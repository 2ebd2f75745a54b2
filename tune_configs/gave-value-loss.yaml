# GAVE's four loss weights, the sharpness of its action weights, and its expectile level.
algorithm: gave
search: optuna
trials: 24
seeds: 2
space:
  alpha_1: {low: 1, high: 400, log: true}      # return loss
  alpha_2: {low: 0.1, high: 100, log: true}    # action loss
  alpha_3: {low: 0.05, high: 100, log: true}   # expectile loss
  alpha_4: {low: 0.05, high: 100, log: true}   # value-guidance loss
  alpha_r: {low: 1, high: 1000, log: true}
  tau_e: {low: 0.5, high: 0.99}
trial_settings: {updates: 800, validations: 1}
retrain: 3
