# Replays every entry and builds the leaderboard. On the default branch, it also publishes the site to GitHub Pages.
name: Leaderboard

on:
  pull_request:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
          cache: pip
      - run: pip install .
      - name: Verify the entries, and build the site
        run: ragen-tasks leaderboard leaderboard --out site --repository "$GITHUB_SERVER_URL/$GITHUB_REPOSITORY"
      - name: Check that leaderboard/README.md is the table that they give
        run: diff -u leaderboard/README.md site/leaderboard.md
      - uses: actions/upload-pages-artifact@v5
        with:
          path: site

  publish:
    if: github.event_name != 'pull_request' && github.ref == 'refs/heads/main'
    needs: build
    runs-on: ubuntu-latest
    concurrency: pages
    permissions:
      id-token: write
      pages: write
    environment:
      name: github-pages
      url: ${{ steps.deployment.outputs.page_url }}
    steps:
      - id: deployment
        uses: actions/deploy-pages@v5
