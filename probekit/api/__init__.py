"""Every public function, and the results that they return."""
