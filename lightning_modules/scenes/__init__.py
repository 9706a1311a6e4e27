"""Generated rooms, streets and objects, scanned by simulated depth cameras and LiDARs."""
