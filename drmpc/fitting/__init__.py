"""From a log of a plant to a problem with fitted disturbances, and innovations that can certify it."""
