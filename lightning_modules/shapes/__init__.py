"""Generated shapes that move and bend, and pairs of depth renders of them with the true flow."""
