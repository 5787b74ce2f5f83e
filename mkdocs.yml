site_name: everyturn
theme: readthedocs
markdown_extensions: [tables, fenced_code]
nav:
  - Getting started: index.md
  - Guides:
      - Command line and configs: command-line.md
      - Monitor and steer a run: monitoring.md
      - Serve a policy: serving.md
      - Environments: environments.md
      - Compiled simulators: simulators.md
      - Array environments: arrays.md
      - Spaces and models: spaces.md
      - Views and memory: views.md
      - Connectors: connectors.md
      - Multi-agent training: multi-agent.md
      - Teams: teams.md
      - QMIX and VDN: cooperation.md
      - Board games and poker: games.md
      - Write an algorithm: algorithms.md
      - Your own loop, sampler and actor state: loops.md
      - Rollouts and episodes: episodes.md
      - Replay: replay.md
      - Datasets and cloning: datasets.md
      - Export: export.md
      - Clusters and recovery: clusters.md
      - Coming from Stable-Baselines3: stable-baselines3.md
      - Coming from RLlib: rllib.md
  - Measurements:
      - Speed: speed.md
      - Learning scores: learning.md
  - Reference:
      - API: api.md
      - Algorithms and the toolkit: toolkit.md
      - Settings: settings.md
      - Metrics: metrics.md
      - Limits: limits.md
      - Stored formats: formats.md
  - Architecture: architecture.md
  - Contributing: contributing.md
