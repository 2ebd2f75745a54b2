"""The largest inputs that bidray accepts."""

MAX_DAYS = 100_000
MAX_ADVERTISERS = 4_096
MAX_TICKS = 1_440
MAX_SLOTS = 16
MAX_IMPRESSIONS = 100_000_000  # a day
MAX_DAY_STEPS = 200_000  # advertisers x ticks: one day's curves must fit in a worker's memory
MAX_LOGGED_ROWS = 3_000_000  # stored impressions x advertisers, in a tick of average size
MAX_AMOUNT = 1e15  # of money or value: the product of two still fits in float32
MAX_CONFIG_BYTES = 1 << 20
MAX_CONFIG_DEPTH = 16
