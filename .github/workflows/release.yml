# For a tag vVERSION, builds and tests the packages on both architectures, and attaches them to a draft release.
name: release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  packages:
    strategy:
      matrix:
        include:
          - { runner: ubuntu-24.04, parts: archive wheel npm image chart }
          - { runner: ubuntu-24.04-arm, parts: archive wheel npm image }
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
        with: { persist-credentials: false }
      - name: The tag is the crate's version
        run: grep --line-regexp --fixed-strings "version = \"${GITHUB_REF_NAME#v}\"" Cargo.toml
      - uses: mamba-org/setup-micromamba@v2
      - name: Install the tools
        run: |
          rustup toolchain install 1.95.0 --profile minimal
          rustup default 1.95.0
          sudo apt-get update
          sudo apt-get install --yes buildah ca-certificates
          sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
          tools=$(scripts/install-tools runtimes)
          echo "TOLLGATE_TEST_TOOLS=$tools" >>"$GITHUB_ENV"
      - name: Build
        run: scripts/dist ${{ matrix.parts }}
      - name: Install each package and run it
        run: |
          export TOLLGATE_BIN=$PWD/dist/tollgate
          cargo test --locked --test e2e -- --ignored install::the_ image::the_sidecar --skip uvx
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.runner }}
          path: dist/tollgate[-_]*
          if-no-files-found: error

  draft:
    needs: packages
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v5
        with: { merge-multiple: true }
      - name: Make the draft
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
        run: |
          sha256sum tollgate* >SHA256SUMS
          gh release create "$GITHUB_REF_NAME" --draft --verify-tag --notes "See CHANGELOG.md." SHA256SUMS tollgate*
