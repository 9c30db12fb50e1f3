#!/usr/bin/env bash
export FERRULE_TEST_TRANSPORTS=rc_mlx5,rc_verbs
exec "$FERRULE_SOURCE/contrib/with-mlx5-model" "$FERRULE_BUILD/test/ib/ib_test" "$@"
