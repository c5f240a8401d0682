# shellcheck shell=bash
# shellcheck disable=SC2154 # Variables are shared.

# Builds XGrammar, which no distribution packages, from its makers' source
# package on PyPI. cmake/FindXGrammar.cmake reads the version from this file.
#
#   XGRAMMAR_ROOT   a prefix that has a copy already; then nothing is installed

xgrammar_version=0.2.9
xgrammar_sha256=87b466bca2475e29bb0323abc62c6c33cbcbcff47e5fb800a3e2099ac9620b90

# build_xgrammar FOLDER: all or nothing.
build_xgrammar() {
  local work=$1.incomplete
  local advice='Build it yourself, and set XGRAMMAR_ROOT to where it is installed.'
  say "Building XGrammar $xgrammar_version in $1"
  rm -rf "$work"
  mkdir -p "$work"/{source,build,prefix/share/doc/xgrammar}
  python3 -m pip --version &>/dev/null || install_packages python3-pip
  # pip runs the package's own code to read its metadata, but checks the hash first.
  python3 -m pip download --quiet --disable-pip-version-check --no-deps --no-binary xgrammar --dest "$work" \
    --requirement <(echo "xgrammar==$xgrammar_version --hash=sha256:$xgrammar_sha256") ||
    die "could not download XGrammar. $advice"
  # Its own settings would build the Python bindings, whatever the command line says.
  echo 'set(XGRAMMAR_BUILD_PYTHON_BINDINGS OFF CACHE BOOL "")' >"$work/build/config.cmake"
  # Without link-time optimization, the library suits any compiler and linker.
  {
    tar -xzf "$work"/xgrammar-*.tar.gz -C "$work/source" --strip-components 1 --no-same-owner &&
      cmake -S "$work/source" -B "$work/build" -G Ninja -DCMAKE_BUILD_TYPE=None \
        -DCMAKE_CXX_FLAGS='-O2 -DNDEBUG -fno-lto -w' \
        -DCMAKE_CXX_COMPILER_LAUNCHER="$(command -v ccache || true)" \
        -DCMAKE_INSTALL_PREFIX="$work/prefix" -DCMAKE_INSTALL_LIBDIR=lib &&
      ninja -C "$work/build" -j "$(job_count)" install
  } &>"$work/log" || die "could not build XGrammar: see $work/log. $advice"
  # With the notices of what it compiles in.
  (
    cd "$work/source" && cat NOTICE LICENSE && printf '\nDLPack\n\n' && cat 3rdparty/dlpack/LICENSE &&
      printf '\nPicoJSON\n\n' && sed '/\*\//q' 3rdparty/picojson/picojson.h
  ) >"$work/prefix/share/doc/xgrammar/copyright"
  mv "$work/prefix" "$1"
  rm -rf "$work"
}

install_xgrammar() {
  local folder=$cache/xgrammar-$xgrammar_version
  [[ -z ${XGRAMMAR_ROOT:-} && ! -d $folder ]] || return 0
  mkdir -p "$cache"
  (
    flock 8
    [[ -d $folder ]] || build_xgrammar "$folder" </dev/null
  ) 8>"$cache/xgrammar.lock" || exit 1
}
