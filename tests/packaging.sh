#!/bin/sh
# Installs a built wheel, and then the committed tree by its git URL, and with each runs the README's
# example outside the checkout. $1 is a Python whose dependencies are borrowed, to save time.
set -eu
python=$(cd "$(dirname "$1")" && pwd)/$(basename "$1")
checkout=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
cp "$checkout/examples/train.py" "$checkout/examples/opticks.txt" .

install_and_train() {
    rm -rf site
    "$python" -m pip install --quiet --no-deps --target site "$1"
    export PYTHONPATH="$scratch/site"
    "$python" -c 'import ebbtide; print(ebbtide.__file__)' | grep -q "^$scratch/site/"
    site/bin/ebbtide run train.py --text opticks.txt --width 128 --depth 1 --steps 3 2>report ||
        { cat report; exit 1; }
    grep -q "in 3 steps" report
    unset PYTHONPATH
    echo "installed and trained: $1"
}

"$python" -m build --outdir dist "$checkout" >build.log 2>&1 || { cat build.log; exit 1; }
install_and_train dist/*.whl
if git -C "$checkout" rev-parse HEAD >/dev/null 2>&1; then
    install_and_train "git+file://$checkout"
else
    echo "skipped the git URL: this is no git checkout"
fi
