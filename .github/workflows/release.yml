# A tag vX.Y.Z pushes the image, and publishes the wheel and the chart as a GitHub release.
name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  test:
    uses: ./.github/workflows/test.yml

  release:
    needs: test
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    env:
      # Repository variables and a secret name the image's registry and the account there.
      IMAGE: ${{ vars.IMAGE_REPOSITORY }}
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Build the wheel and the chart
        run: |
          : "${IMAGE:?set the repository variable IMAGE_REPOSITORY}"
          yq --inplace '.image.repository = strenv(IMAGE)' charts/piton/values.yaml
          make dist
      - name: Check that the tag is their version
        run: |
          version=${GITHUB_REF_NAME#v}
          ls "dist/piton_operator-$version-py3-none-any.whl" "dist/piton-$version.tgz"
          test "$(yq .appVersion charts/piton/Chart.yaml)" = "$version"
      - uses: docker/setup-qemu-action@v3
        with:
          platforms: arm64
      - uses: docker/setup-buildx-action@v3
      - name: Build and push the image
        env:
          REGISTRY_USER: ${{ vars.REGISTRY_USER }}
          REGISTRY_PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        run: |
          docker login "${IMAGE%%/*}" --username "$REGISTRY_USER" --password-stdin <<<"$REGISTRY_PASSWORD"
          docker buildx build --platform linux/amd64,linux/arm64 --push \
            --tag "$IMAGE:${GITHUB_REF_NAME#v}" .
      - name: Publish
        env:
          GH_TOKEN: ${{ github.token }}
        run: gh release create "$GITHUB_REF_NAME" dist/* --verify-tag --generate-notes
