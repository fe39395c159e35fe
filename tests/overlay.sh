# Sourced by the scripts that test in an environment of their own, at $venv.

# Makes it, laid over the active one, and sets $own to its folder of packages.
make_overlay() {
    packages='import sysconfig; print(sysconfig.get_path("purelib"))'
    python -m venv --without-pip "$venv"
    own=$("$venv/bin/python" -c "$packages")
    python -c "$packages" > "$own/active-environment.pth"
}

add_packages() {
    "$venv/bin/python" -m pip install --quiet --no-compile --no-warn-conflicts "$@"
}
