updates: 10
batch_size: 8
learning_rate: 0.003
schedule: cosine
warmup: 0.05
weight_decay: 0.0
max_grad_norm: null
validations: 1
score_exponent: 2.0
conversions: expected
train_days: null
validation_days: null
hidden:
- 8
expectile: 0.8
temperature: 0.01
discount: 1.0
target_update_rate: 0.05
