"""Looking at data: previews, profiles and forecasts, and how they are shown."""
