"""All that exists to open what earlier releases stored. No other module names a release."""
