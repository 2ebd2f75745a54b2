updates: 10
batch_size: 8
validations: 1
hidden:
- 8
expectile: 0.8
