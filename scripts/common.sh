# Sourced by setup and test, from the root of the checkout.

print_message() { printf '%s\n' "$*" >&2; }
exit_with_error() { print_message "$0: $*"; exit 1; }
has_command() { command -v "$1" >/dev/null; }

read_package_list() { grep -Ev '^(#|$)' "scripts/packages/$1.txt"; }

find_missing_packages() {
    local package
    for package; do
        [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed* ]] ||
            echo "$package"
    done
}

run_as_root() {
    if ((EUID == 0)); then
        "$@"
    elif has_command sudo; then
        sudo "$@"
    else
        exit_with_error "root is required, and sudo is not installed: $*"
    fi
}

run_apt_get() {
    run_as_root env DEBIAN_FRONTEND=noninteractive NEEDRESTART_SUSPEND=1 \
        apt-get -qq -y -o DPkg::Lock::Timeout=300 "$@" >/dev/null
}

update_package_lists() {
    run_apt_get update ||
        print_message "Some package lists could not be updated; continuing with the others."
}

install_packages() {
    local missing
    mapfile -t missing < <(find_missing_packages "$@")
    ((${#missing[@]})) || return 0
    print_message "Installing ${missing[*]}"
    update_package_lists
    run_apt_get install --no-install-recommends "${missing[@]}"
}

# Installs the checkout into .venv, unless the stamp matches this directory and pyproject.toml.
install_project() {
    local target=$1 stamp=.venv/installed-$2 expected_stamp
    expected_stamp=$(pwd -P; cksum pyproject.toml)
    [[ -f $stamp && $(<"$stamp") == "$expected_stamp" ]] && return
    print_message "Installing Python packages into .venv"
    .venv/bin/python -m pip install --quiet --disable-pip-version-check "${@:3}" --editable "$target" >&2
    echo "$expected_stamp" >"$stamp"
}
