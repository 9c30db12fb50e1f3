#!/usr/bin/env bash
exec "$FERRULE_SOURCE/contrib/with-mlx5-model" "$FERRULE_BUILD/test/mlx5_model/device_test" "$@"
