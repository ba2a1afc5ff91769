from tfglow.engine.runtime import start_tensorflow

start_tensorflow()
