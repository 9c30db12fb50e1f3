# shellcheck shell=bash
# install_conda_package NAME=VERSION [SPECIFICATION...]: installs conda-forge packages into a cache
# directory, once, and appends its programs to PATH. Skips the test if that needs micromamba.
# Sets conda_prefix to that directory.
install_conda_package() {
    conda_prefix=${XDG_CACHE_HOME:-$HOME/.cache}/ferrule/${1/=/-}
    if [[ ! -e $conda_prefix/installed ]]; then
        require_programs micromamba
        micromamba create -qy -p "$conda_prefix" -c conda-forge "$@"
        touch "$conda_prefix/installed"
    fi
    PATH=$PATH:$conda_prefix/bin
}
