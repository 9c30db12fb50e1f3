# shellcheck shell=bash
# Makes Clang use the libstdc++ and startup files of the g++ on PATH, not those of an older GCC.
# shellcheck disable=SC2034 # the steps use it
gcc_install_option=--gcc-install-dir=$(realpath "$(dirname "$(g++ -print-libgcc-file-name)")")
