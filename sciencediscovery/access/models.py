from django.conf import settings
from django.db import models

from cas.models import Project
from sciencediscovery.protocol import Role

PROJECT_ROLES = [(role.value, role.value) for role in Role if role is not Role.OPERATOR]


class Membership(models.Model):
    user = models.ForeignKey(settings.AUTH_USER_MODEL, models.CASCADE)
    project = models.ForeignKey(Project, models.CASCADE)
    role = models.CharField(max_length=10, choices=PROJECT_ROLES)

    class Meta:
        constraints = (models.UniqueConstraint(fields=["user", "project"], name="one_role_per_project"),)
        permissions = (("operate", "Can run store-wide jobs"),)

    def __str__(self) -> str:
        return f"{self.user} is a {self.role} of {self.project}"


class Token(models.Model):
    """Only a SHA-256 of the secret is stored. It comes from 256 random bits, so it needs no slow, salted hash."""

    prefix = models.CharField(max_length=12, unique=True, editable=False, help_text="How the token begins.")
    secret_hash = models.CharField(max_length=64, unique=True, editable=False)
    name = models.CharField(max_length=100, blank=True, help_text="What it is for.")
    created_at = models.DateTimeField(auto_now_add=True)
    expires_at = models.DateTimeField(null=True, blank=True)
    revoked = models.BooleanField(default=False)
    project = models.ForeignKey(Project, models.CASCADE, null=True, blank=True)
    role = models.CharField(max_length=10, choices=[(role.value, role.value) for role in Role])
    maker = models.ForeignKey(
        settings.AUTH_USER_MODEL,
        models.CASCADE,
        null=True,
        blank=True,
        editable=False,
        help_text="Who made it in the browser. Not known for a token from the command line or from release 0.1.0.",
    )
    seen_secrets = models.JSONField(default=list, editable=False, help_text="Fingerprints: see `seen_secrets.py`.")

    class Meta:
        constraints = (
            models.CheckConstraint(
                condition=models.Q(role="operator", project__isnull=True)
                | (~models.Q(role="operator") & models.Q(project__isnull=False)),
                name="a_project_or_an_operator",
                violation_error_message="An operator's token has no project, and every other token has one.",
            ),
        )

    def __str__(self) -> str:
        return self.prefix
