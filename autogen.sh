#!/bin/sh
# Generates ./configure in a fresh checkout.
set -e
cd "$(dirname "$0")"
mkdir -p m4
exec autoreconf --install
