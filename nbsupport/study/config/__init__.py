"""What a run is asked to do: settings, profiles, attack suites and plugins."""
