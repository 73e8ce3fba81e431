"""What the plugin adds to pytest's command line."""

UPDATE_FLAG = "--update-schedules"
